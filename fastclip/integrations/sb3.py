"""RAT as an algorithm of Stable-Baselines3."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, ClassVar, Literal

import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from torch import Tensor, nn

import fastclip

__all__ = ["RAT"]

_Observations = Tensor | dict[str, Tensor]
_RATIO_BOUNDS = 0.1, 10.0
_RAISED_ENT_COEF = 0.2  # in units of the normalised advantages


class RAT(OnPolicyAlgorithm):  # type: ignore[misc]
    """Natural policy gradients in a trust region, by :class:`fastclip.optim.RAT`. Use it as `PPO`.

    After each rollout, ``actor_optimizer`` steps the parameters that the actions depend on. Then
    ``policy.optimizer``, which is Adam unless ``policy_kwargs`` names another, fits the values.
    Arguments that are not listed here are those of ``stable_baselines3.PPO``.

    Args:
        learning_rate: the actor's highest rate, or a function of the progress that remains.
        batch_size: the samples in one solve. A pass leaves out the few that are left over.
        n_epochs: the actor's passes over a rollout.
        max_kl: as for :class:`fastclip.optim.RAT`. So are ``memory`` and ``decay``.
        damping: likewise. Stable-Baselines3's networks learn better with ten times its default.
        log_std_rate: the rate of a Gaussian policy's ``log_std``, as a share of the actor's. At 1,
            the policy narrows about twice as fast as PPO's.
        min_entropy: while the mean entropy of discrete actions is below this, in nats, ``ent_coef``
            is raised by 0.2 in the states that are below it. Natural gradients would otherwise
            soon end all exploration.
        bound_coef: the weight of a penalty on a mean action outside the action space. Actions are
            clipped there, so the returns alone would never bring it back.
        vf_learning_rate: the critic's rate. Its last layer's is multiplied by the spread of the
            returns, so that rewards of any size are learnt as quickly.
        vf_batch_size: the samples in one of the critic's steps.
        vf_epochs: the critic's passes over a rollout.
        max_grad_norm: the clip of the critic's gradient.
        policy_kwargs: as for ``PPO``, but ``share_features_extractor`` is off unless it is given,
            since the critic's steps would move the policy outside the trust region. Without
            ``log_std_init`` or gSDE, each action's standard deviation starts at half the
            distance from 0 to its farther bound, and at most at 1.

    Raises:
        ValueError: for a setting out of range, or a policy that has no per-sample gradients.

    Example:
        >>> model = RAT("MlpPolicy", "CartPole-v1").learn(60_000)
        >>> action, _ = model.predict(observation)
    """

    policy_aliases: ClassVar[dict[str, Any]] = dict(PPO.policy_aliases)
    policy_kwargs: dict[str, Any]
    _current_progress_remaining: float

    def __init__(
        self,
        policy: str | type[nn.Module],
        env: Any,
        learning_rate: float | Callable[[float], float] = 0.1,
        n_steps: int = 2048,
        batch_size: int = 256,
        n_epochs: int = 4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        *,
        max_kl: float | None = 2e-4,
        damping: float = 1.0,
        memory: Literal["gradient", "kaczmarz"] | None = "kaczmarz",
        decay: float = 0.9,
        log_std_rate: float = 0.2,
        min_entropy: float = 0.3,
        bound_coef: float = 0.3,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_learning_rate: float = 1e-3,
        vf_batch_size: int = 128,
        vf_epochs: int = 5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=1.0,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=(
                spaces.Box,
                spaces.Discrete,
                spaces.MultiDiscrete,
                spaces.MultiBinary,
            ),
        )
        self.batch_size, self.n_epochs, self.log_std_rate = batch_size, n_epochs, log_std_rate
        self.max_kl, self.damping, self.memory, self.decay = max_kl, damping, memory, decay
        self.normalize_advantage, self.vf_learning_rate = normalize_advantage, vf_learning_rate
        self.vf_batch_size, self.vf_epochs = vf_batch_size, vf_epochs
        self.min_entropy, self.bound_coef = min_entropy, bound_coef
        if _init_setup_model:
            self._setup_model()

    def __setattr__(self, name: str, value: Any) -> None:
        """Stable-Baselines3 copies these settings once, and would ignore a later value."""
        super().__setattr__(name, value)
        if name in ("gamma", "gae_lambda") and hasattr(self, "rollout_buffer"):
            setattr(self.rollout_buffer, name, value)
        elif name == "learning_rate" and hasattr(self, "lr_schedule"):
            self._setup_lr_schedule()

    def _check_settings(self) -> None:
        fewest = 2 if self.normalize_advantage else 1  # One advantage less its mean is zero.
        counts = {"n_steps": 1, "batch_size": fewest, "n_epochs": 1}
        for name, low in (counts | {"vf_batch_size": 1, "vf_epochs": 1}).items():
            if not hasattr(value := getattr(self, name), "__index__") or value < low:
                raise ValueError(f"`{name}` must be an integer of at least {low}, not {value!r}")
        if self.n_steps * self.n_envs < fewest:
            raise ValueError("`n_steps` must give a rollout two samples, to normalise advantages")
        if not (isinstance(value := self.max_grad_norm, Real) and float(value) > 0):
            raise ValueError(f"`max_grad_norm` must be a positive number, not {value!r}")
        for name in ("log_std_rate", "vf_learning_rate", "min_entropy", "bound_coef"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) < torch.inf):
                raise ValueError(f"`{name}` must be a finite number of at least 0, not {value!r}")

    def _setup_model(self) -> None:
        self._check_settings()
        given = self.policy_kwargs  # `load` compares what it is given with these.
        self.policy_kwargs = {"share_features_extractor": False} | given
        super()._setup_model()
        self.policy_kwargs, policy = given, self.policy
        policy._get_constructor_parameters = partial(_constructor_parameters, policy)

        if "log_std_init" not in given and not policy.squash_output:
            self._fit_first_std()

        actor, critic = self._actor_and_critic()
        groups = _apart(actor, self._log_std)
        self.actor_optimizer = fastclip.optim.RAT(
            [group for group in groups if group["params"]],
            self.lr_schedule(1),
            max_norm=torch.inf,  # It then skips a step that is not finite, even with no `max_kl`.
            **self._settings(),
        )
        groups = _apart(critic, policy.value_net.parameters())
        policy.optimizer = policy.optimizer_class(
            groups, lr=self.vf_learning_rate, **policy.optimizer_kwargs
        )

    @property
    def _log_std(self) -> list[Tensor]:
        """A Gaussian policy's, if it is a parameter."""
        return [p for name, p in self.policy.named_parameters(recurse=False) if name == "log_std"]

    def _bounds(self) -> list[Tensor]:
        ends = self.action_space.low, self.action_space.high
        return [
            torch.tensor(end, dtype=torch.float32, device=self.device).flatten() for end in ends
        ]

    @torch.no_grad()
    def _fit_first_std(self) -> None:
        """With Stable-Baselines3's 1, a third of the first actions in [-1, 1] would be clipped."""
        for log_std in self._log_std:
            low, high = self._bounds()
            if log_std.requires_grad and log_std.shape == low.shape and not log_std.any():
                std = low.abs().maximum(high.abs()) / 2
                log_std.copy_(std.where(std > 0, 1).clamp(max=1).log())

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_kl", "damping", "memory", "decay")}

    @torch.enable_grad()
    def _actor_and_critic(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that the actions depend on, and the values. It tries out an update."""
        policy = self.policy
        trainable = [p for p in policy.parameters() if p.requires_grad]

        def used_by(output: Tensor) -> list[Tensor]:
            grads = torch.autograd.grad(output.sum(), trainable, allow_unused=True)
            return [p for p, grad in zip(trainable, grads, strict=True) if grad is not None]

        if any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in policy.modules()):
            raise ValueError(
                "RAT needs each sample's own gradient, and batch normalisation mixes the samples: "
                "use LayerNorm or GroupNorm"
            )
        zeros = self.rollout_buffer.observations  # By step and by environment.
        zeros = {k: x[0] for k, x in zeros.items()} if isinstance(zeros, dict) else zeros[0]
        observations = obs_as_tensor(zeros, self.device)
        with torch.no_grad():
            policy.set_training_mode(False)
            actions = policy.get_distribution(observations).mode()
        log_probs = policy.get_distribution(observations).log_prob(actions)
        values = policy.predict_values(observations)
        # RAT calls the actor and the critic apart, and a custom policy may not have foreseen that.
        whole = policy.evaluate_actions(observations, actions)
        if not (torch.allclose(whole[0], values) and torch.allclose(whole[1], log_probs, 1e-6, 0)):
            raise ValueError(
                "this policy's `get_distribution` and `predict_values`, which RAT trains, "
                "disagree with its `evaluate_actions`"
            )
        actor = used_by(log_probs)
        self._jacobian(actor, observations, actions)
        return actor, used_by(values)

    def _jacobian(
        self, actor: list[Tensor], observations: _Observations, actions: Tensor
    ) -> "fastclip.per_sample.Jacobian":
        """Its ``aux`` is what `_bonus` needs of each sample's distribution."""

        def log_prob(observation: _Observations, action: Tensor) -> tuple[Tensor, list[Any]]:
            distribution, aux = self.policy.get_distribution(observation), []
            if not isinstance(self.action_space, spaces.Box):
                aux = [distribution.entropy()] if self.min_entropy else []
            elif self.bound_coef and not self.policy.squash_output:
                try:
                    aux = [distribution.distribution.mean, distribution.distribution.variance]
                except (AttributeError, NotImplementedError):
                    aux = [None]
            if any(each is None for each in aux):
                raise ValueError(
                    "this policy's distribution has no `entropy`, or no `distribution` with a mean "
                    "and a variance: pass min_entropy=0 and bound_coef=0"
                )
            return distribution.log_prob(action), aux

        return fastclip.per_sample.jacobian(log_prob, actor, observations, actions, has_aux=True)

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """Fills the buffer, at the size that ``n_steps`` now has."""
        self._check_settings()
        rollout_buffer.buffer_size = n_rollout_steps
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)

    def train(self) -> None:
        """Updates the actor and then the critic from the rollout buffer."""
        self._check_settings()  # A callback or `load` may have changed them.
        self.policy.set_training_mode(True)
        # The last rollout can overshoot, and a linear schedule would then step backwards.
        self._current_progress_remaining = max(self._current_progress_remaining, 0.0)
        self._update_learning_rate(self.actor_optimizer)
        for group in self.actor_optimizer.param_groups:
            group.update(self._settings())
            if group["params"][0] in set(self._log_std):
                group["lr"] *= self.log_std_rate
        buffer, logs = self.rollout_buffer, defaultdict[str, list[Tensor]](list)
        for _ in range(self.n_epochs):
            # A short last minibatch would take a whole step, judged on its few samples.
            whole = max(buffer.buffer_size * self.n_envs // self.batch_size, 1)
            for batch in islice(buffer.get(self.batch_size), whole):
                for name, value in self._update_actor(batch).items():
                    logs[name].append(value)

        spread = float(buffer.returns.std())
        spread = spread if 0 < spread < torch.inf else 1.0
        body, head = self.policy.optimizer.param_groups
        body["lr"], head["lr"] = self.vf_learning_rate, self.vf_learning_rate * spread
        for _ in range(self.vf_epochs):
            logs["value_loss"] += [
                self._update_critic(batch, spread) for batch in buffer.get(self.vf_batch_size)
            ]

        self._n_updates += self.n_epochs
        for name, values in logs.items():
            self.logger.record(f"train/{name}", float(torch.stack(values).mean()))
        explained = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        self.logger.record("train/explained_variance", explained)
        for log_std in self._log_std:
            self.logger.record("train/std", float(log_std.detach().exp().mean()))
        self.logger.record("train/skipped_steps", int(self.actor_optimizer.skipped_steps))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _update_actor(self, batch: Any) -> dict[str, Tensor]:
        optimizer, actions, advantages = self.actor_optimizer, batch.actions, batch.advantages
        if isinstance(self.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        if self.normalize_advantage:
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        actor = [p for group in optimizer.param_groups for p in group["params"]]
        jac = self._jacobian(actor, batch.observations, actions)
        log_ratio = jac.output - batch.old_log_prob
        ratio = log_ratio.exp()
        optimizer.zero_grad()
        optimizer.backward(
            jac, advantages + self._bonus(jac, actions), ratio=ratio.clamp(*_RATIO_BOUNDS)
        )
        optimizer.step()
        return {
            "policy_gradient_loss": -(ratio * advantages).mean(),
            "entropy_loss": (ratio * jac.output).mean(),
            "approx_kl": (ratio - 1 - log_ratio).mean(),
        }

    def _bonus(self, jac: "fastclip.per_sample.Jacobian", actions: Tensor) -> Tensor:
        """Rewards and not losses, so that their gradients are preconditioned with the rest."""
        bonus = self.ent_coef * (jac.output.mean() - jac.output)
        if not jac.aux:
            return bonus
        if isinstance(self.action_space, spaces.Box):
            mean, variance = (each.view_as(actions) for each in jac.aux)
            excess = mean - mean.clamp(*self._bounds())
            return bonus - self.bound_coef * (excess * (actions - mean) / variance).sum(1)
        entropy = jac.aux[0].flatten()
        is_low = entropy.maximum(entropy.mean()) < self.min_entropy
        return bonus - _RAISED_ENT_COEF * is_low * (jac.output + entropy)

    def _update_critic(self, batch: Any, spread: float) -> Tensor:
        optimizer = self.policy.optimizer
        values = self.policy.predict_values(batch.observations).flatten()
        loss = nn.functional.mse_loss(values, batch.returns)
        optimizer.zero_grad()
        (loss / spread**2).backward()
        body, head = (group["params"] for group in optimizer.param_groups)
        for parameter in head:  # With its rate, this trains the last layer in units of `spread`.
            parameter.grad *= spread
        if fastclip.clip_grad_norm_(body + head, self.max_grad_norm).isfinite():
            optimizer.step()
        return loss.detach()

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int = 1,
        tb_log_name: str = "RAT",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "RAT":
        """Trains for ``total_timesteps``, rounded up to whole rollouts, and returns the model."""
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Loads weights and optimizers. It refuses another algorithm's before it changes any."""
        saved = load_path_or_dict
        if not isinstance(saved, dict):
            _, saved, _ = load_from_zip_file(saved, load_data=False, device=device)
        if "policy.optimizer" in saved and len(saved["policy.optimizer"]["param_groups"]) == 1:
            raise ValueError(
                "RAT cannot load another algorithm's optimizer. To start from PPO's weights, give "
                "RAT the same `policy_kwargs`, and call "
                "model.policy.load_state_dict(PPO.load(path).policy.state_dict())"
            )
        super().set_parameters(saved, exact_match, device)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "actor_optimizer"], []


def _constructor_parameters(policy: Any) -> dict[str, Any]:
    """What ``policy.save`` stores. Stable-Baselines3 leaves out that there are two features
    extractors, so its ``load`` would give the actor the critic's."""
    saved = type(policy)._get_constructor_parameters(policy)
    return saved | {"share_features_extractor": policy.share_features_extractor}


def _apart(parameters: list[Tensor], special: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Two groups: the ordinary parameters, and the special ones."""
    chosen = set(special)
    return [{"params": [p for p in parameters if (p in chosen) == last]} for last in (False, True)]

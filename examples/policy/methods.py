"""The six ways to update the actor. They differ in what `backward` leaves in `.grad`."""

import abc
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, kl_divergence

import fastclip
from fastclip import natural
from policy import ranks
from policy.networks import Actor, Critic
from policy.rollout import Batch
from policy.settings import Settings

Optimizer = fastclip.optim.SGD | fastclip.optim.Adam


class Method(abc.ABC):
    """With a ``critic``, whose trunk is the actor's, it updates both."""

    def __init__(self, actor: Actor, settings: Settings, critic: Critic | None = None) -> None:
        self.actor, self.settings, self.critic = actor, settings, critic
        self.network = actor if critic is None else nn.ModuleList([actor, critic])
        self.parameters: list[Tensor] = list(self.network.parameters())
        max_norm = limit(settings.max_norm) if settings.clip == "step" else torch.inf
        self.optimizer = self.make_optimizer(max_norm)

    def make_optimizer(self, max_norm: float | Tensor) -> Optimizer:
        lr, momentum = self.settings.lr, self.settings.momentum
        return fastclip.optim.SGD(self.parameters, lr, momentum, max_norm=max_norm)

    @abc.abstractmethod
    def backward(self, batch: Batch) -> None: ...

    def update(self, batch: Batch) -> float:
        """Step unless the gradient is not finite, and return its norm before it was clipped."""
        self.optimizer.zero_grad()
        self.backward(batch)
        if not isinstance(self.optimizer, fastclip.optim.RAT):  # which does this itself
            ranks.average_grads(self.parameters)
        self.optimizer.step()
        assert self.optimizer.last_clip is not None
        return float(self.optimizer.last_clip.total_norm)

    def weigh(self, batch: Batch, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """The clamped importance ratios, and the normalised advantages."""
        ratio = (log_probs - batch.log_probs).exp()
        ratio = ratio.clamp(self.settings.min_ratio, self.settings.max_ratio)
        advantages = batch.advantages - batch.advantages.mean()
        measured = {
            "advantage": advantages,
            "objective": ratio * advantages,
            "ratio": ratio.mean() * advantages,
        }[self.settings.normalize]
        scale = measured.detach().square().mean().sqrt()
        return ratio, advantages / (scale + 1e-8)

    def outputs(self, observations: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities and the values, from one pass through a shared trunk."""
        assert self.critic is not None
        features = self.actor.trunk(observations)
        log_probs = self.actor.from_features(features).log_prob(actions)
        return log_probs, self.critic.from_features(features)

    def add_entropy_bonus(self, batch: Batch) -> None:
        if self.settings.entropy:
            (-self.settings.entropy * self.actor(batch.observations).entropy().mean()).backward()

    def jacobian(self, batch: Batch) -> fastclip.per_sample.Jacobian:
        """H: each sample's gradient of its log-probability."""
        return fastclip.per_sample.jacobian(
            self.actor.log_prob, self.actor, batch.observations, batch.actions
        )

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])


class RAT(Method):
    """Transforms the advantages so that the plain policy gradient of them is the natural one."""

    optimizer: fastclip.optim.RAT

    def make_optimizer(self, max_norm: float | Tensor) -> Optimizer:
        memory: Any = None if self.settings.memory == "none" else self.settings.memory
        groups: list[dict[str, Any]] = [{"params": self.parameters}]
        if (log_std := self.actor.log_std) is not None and self.settings.log_std_rate != 1:
            groups = [
                {"params": [each for each in self.parameters if each is not log_std]},
                {"params": [log_std], "lr": self.settings.lr * self.settings.log_std_rate},
            ]
        return fastclip.optim.RAT(
            groups,
            self.settings.lr,
            max_kl=self.settings.max_kl if self.settings.max_kl < torch.inf else None,
            damping=self.settings.damping,
            max_norm=max_norm,
            memory=memory,
            replica_group=ranks.group(),
        )

    def backward(self, batch: Batch) -> None:
        if self.critic is None:
            jac = self.jacobian(batch)
            ratio, advantages = self.weigh(batch, jac.output)
            self.optimizer.backward(jac, advantages, ratio=ratio)
        else:
            self.shared_loss(batch).backward()
        self.add_entropy_bonus(batch)

    def shared_loss(self, batch: Batch) -> Tensor:
        def likelihood(observation: Tensor, action: Tensor, noise: Tensor) -> Tensor:
            """Of the action, and of a value that is drawn from around the critic's."""
            log_prob, value = self.outputs(observation, action)
            return log_prob - (value - (value + noise).detach()).square()

        samples = batch.observations, batch.actions, torch.randn_like(batch.targets)
        jac = fastclip.per_sample.jacobian(likelihood, self.network, *samples)
        log_probs, values = self.outputs(batch.observations, batch.actions)
        ratio, advantages = self.weigh(batch, log_probs)
        columns = torch.stack([advantages, torch.ones_like(advantages)], 1)
        x, u = self.optimizer.solve(jac, columns, ratio=ratio.detach()).unbind(1)
        return (-ratio * x).mean() + (u * (values - batch.targets).square()).mean()


class Preconditioned(Method):
    """Diagonal Fisher, K-FAC or EKFAC, all of which are estimated from H."""

    def __init__(self, actor: Actor, settings: Settings, critic: None = None) -> None:
        super().__init__(actor, settings)
        self.fisher: natural.Preconditioner
        if settings.algo == "diag":
            self.fisher = natural.Diagonal(actor, damping=settings.damping)
        else:
            self.fisher = {"kfac": natural.KFAC, "ekfac": natural.EKFAC}[settings.algo](
                actor, damping=settings.damping, decay=settings.decay, refresh=settings.refresh
            )

    def backward(self, batch: Batch) -> None:
        jac = self.jacobian(batch)
        ratio, advantages = self.weigh(batch, jac.output)
        jac.backward(-ratio * advantages / len(ratio))
        self.add_entropy_bonus(batch)
        if self.settings.clip == "gradient":
            fastclip.clip_grad_norm_(self.parameters, self.settings.max_norm)
        self.fisher.update(jac)
        step = self.fisher.solve(fastclip.flat_grads(self.parameters))
        if self.settings.algo != "diag":
            lr = self.optimizer.param_groups[0]["lr"]
            step = self.fisher.cap_kl(step, self.settings.max_kl, lr)
        fastclip.set_grads_from_flat(self.parameters, step)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fisher": self.fisher.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.fisher.load_state_dict(state["fisher"])


class FisherVectorProducts(Method):
    """Conjugate gradients on the Hessian of the KL divergence, which needs no H."""

    def backward(self, batch: Batch) -> None:
        settings = self.settings
        policy = self.actor(batch.observations)
        log_probs = policy.log_prob(batch.actions)
        ratio, advantages = self.weigh(batch, log_probs.detach())
        (-ratio * advantages * log_probs).mean().backward(retain_graph=True)
        self.add_entropy_bonus(batch)
        fisher = natural.ConjugateGradient(
            self.actor, damping=settings.damping, iterations=settings.cg_iterations
        )
        fisher.update(kl_divergence(detached(policy), policy).mean())
        step = fisher.solve(fastclip.flat_grads(self.parameters))
        if settings.rescale == "unit":
            step = fisher.normalize(step)
        else:
            step = fisher.limit(
                step, settings.limit, "l2" if settings.rescale == "l2" else "fisher"
            )
        fastclip.set_grads_from_flat(self.parameters, step)


class PPO(Method):
    """The clipped surrogate objective, with Adam."""

    def make_optimizer(self, max_norm: float | Tensor) -> Optimizer:
        return fastclip.optim.Adam(self.parameters, self.settings.ppo_lr, max_norm=max_norm)

    def backward(self, batch: Batch) -> None:
        value_loss: Tensor | float = 0.0
        if self.critic is None:
            log_probs = self.actor.log_prob(batch.observations, batch.actions)
        else:
            log_probs, values = self.outputs(batch.observations, batch.actions)
            value_loss = (values - batch.targets).square().mean()
        _, advantages = self.weigh(batch, log_probs)
        ratio = (log_probs - batch.log_probs).exp()
        clipped = ratio.clamp(1 - self.settings.ppo_clip, 1 + self.settings.ppo_clip)
        (value_loss - torch.minimum(ratio * advantages, clipped * advantages).mean()).backward()
        self.add_entropy_bonus(batch)


METHODS: dict[str, type[Method]] = {
    "rat": RAT,
    "diag": Preconditioned,
    "fvp": FisherVectorProducts,
    "kfac": Preconditioned,
    "ekfac": Preconditioned,
    "ppo": PPO,
}


def limit(max_norm: float) -> float | Tensor:
    """A flag of 0 freezes the network. The optimizers take that only as a tensor."""
    return max_norm or torch.zeros(())


def detached(policy: Distribution) -> Distribution:
    if isinstance(policy, Categorical):
        return Categorical(logits=policy.logits.detach(), validate_args=False)
    normal = Normal(policy.mean.detach(), policy.stddev.detach(), validate_args=False)
    return Independent(normal, 1, validate_args=False)

"""What only a GPU can show: streams, graphs, waits, launches and devices."""

from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest
import torch

import fastclip
from tests.gpu.hardware import kernels_of, never_waiting
from tests.oracle import (
    REALS,
    assert_norm,
    assert_rounded,
    assert_same,
    norm64,
    parameters_for,
    scaler_at,
    wide,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# About 50 ms: long enough for work on the wrong stream to overtake.
DELAY_CYCLES = 10**8


def gradients(count=6, device="cuda", dtypes=REALS):
    sizes = [300_001 if i == 1 else 1 + 37 * i % 1000 for i in range(count)]
    return [torch.randn(n).to(device, dtypes[i % len(dtypes)]) for i, n in enumerate(sizes)]


def assert_clipped(grads, before, norm, max_norm):
    total = norm64(before)
    assert_norm(norm, total)
    for grad, old in zip(grads, before, strict=True):
        assert_rounded(grad, wide(old) * min(max_norm / (total + 1e-6), 1))


@pytest.mark.parametrize("count", [6, 1000])
def test_launch_count(backend, count):
    parameters = parameters_for(gradients(count, dtypes=[torch.float32, torch.bfloat16]))
    scaler = scaler_at(2.0, "cuda")
    clipper = fastclip.Clipper(torch.optim.SGD(parameters), 1.0, clip_value=0.5, scaler=scaler)

    def scaled():
        clipper.clip_()
        scaler._per_optimizer_states.clear()  # As update() does, without its launch.

    for call in (lambda: fastclip.clip_grad_norm_(parameters, 1.0), scaled):
        kernels = kernels_of(call)
        assert len(kernels) == 2, kernels


@pytest.mark.parametrize("count", [6, 1100])
def test_a_side_stream(backend, count):
    before = gradients(count)
    grads = [torch.zeros_like(grad) for grad in before]
    parameters, stream = parameters_for(grads), torch.cuda.Stream()
    fastclip.clip_grad_norm_(parameters, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        torch._foreach_copy_(grads, before)
        norm = fastclip.clip_grad_norm_(parameters, 1.0)
        after = [grad.clone() for grad in grads]
    stream.synchronize()
    assert_clipped(after, before, norm, 1.0)


def test_streams_and_threads_share_no_workspace(backend):
    def measure(value):
        with torch.cuda.stream(torch.cuda.Stream()), fastclip.use_backend(backend):
            tensors = [torch.full((1 << 22,), float(value), device="cuda")]
            return torch.stack([fastclip.get_total_norm(tensors) for _ in range(50)]).tolist()

    assert measure(1) == [2048] * 50
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(measure, range(4))) == [[2048 * value] * 50 for value in range(4)]


@pytest.mark.parametrize("count", [6, 300, 1100])
def test_graph_replay_with_changed_values(backend, count):
    grads, max_norm = gradients(count), torch.ones((), device="cuda")
    parameters, graph = parameters_for(grads), torch.cuda.CUDAGraph()
    fastclip.clip_grad_norm_(parameters, max_norm)
    with torch.cuda.graph(graph):
        norm = fastclip.clip_grad_norm_(parameters, max_norm)
    for limit in (3.0, 1e6, 20.0):
        before = gradients(count)
        torch._foreach_copy_(grads, before)
        max_norm.fill_(limit)
        # This would overwrite any table or workspace that the graph does not own.
        fastclip.clip_grad_norm_(parameters_for(gradients(count + 1)), 1.0)
        graph.replay()
        assert_clipped(grads, before, norm, limit)


def test_graph_replay_follows_the_loss_scale_and_finds_an_inf(backend):
    grad, scaler = torch.ones(10_000, device="cuda"), scaler_at(4.0, "cuda")
    clipper = fastclip.Clipper(torch.optim.SGD(parameters_for([grad])), 1000.0, scaler=scaler)
    clipper.clip_()
    scaler.update()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = clipper.clip_()
        scaler.update()
    for value, total_norm, next_scale in [(8.0, 200, 4), (inf, inf, 2), (8.0, 400, 2)]:
        grad.fill_(value)
        graph.replay()
        assert (result.total_norm.item(), scaler.get_scale()) == (total_norm, next_scale)
        assert result.found_inf.item() == (value == inf)


def test_graph_replay_moves_a_threshold(backend):
    grad, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    clipper = fastclip.Clipper(parameters_for([grad]), fastclip.Percentile(100, 1, inf))
    clipper.clip_()
    with torch.cuda.graph(graph):
        result = clipper.clip_()
    for value, limit in [(3.0, 2), (5.0, 6), (1.0, 10)]:
        grad.fill_(value)
        graph.replay()
        assert (result.total_norm.item(), result.max_norm.item()) == (2 * value, limit)


@pytest.mark.parametrize("strided", [False, True])
def test_nothing_waits_for_the_gpu(backend, strided):
    grads, limit = gradients(), torch.ones((), device="cuda")
    if strided:  # This one takes the torch back end.
        grads.append(torch.ones(8, device="cuda")[::2])
    parameters = parameters_for(grads)
    rules = [1.0, limit, torch.ones(()), fastclip.Percentile(90, 2, 1.0), fastclip.ZScore(warmup=2)]
    clippers = [fastclip.Clipper(parameters, rule, clip_value=0.5) for rule in rules]

    def everything():
        for clipper in clippers:
            clipper.clip_()
        fastclip.clip_grad_norm_(parameters, limit, inf)
        fastclip.clip_grads_with_norm_(parameters, 1.0, fastclip.get_total_norm(grads))
        fastclip.clip_grads_with_norm_(parameters, limit, 3.0)
        fastclip.clip_grad_value_(parameters, 0.1)
        return fastclip.grad_stats({str(i): p for i, p in enumerate(parameters)}).norm

    for _ in range(3):
        everything()
    with never_waiting():
        everything()


def test_every_run_gives_the_same_bits(backend):
    tensors = [torch.randn(n, dtype=torch.float64, device="cuda") for n in (20_000_003, 5, 70_000)]
    assert len({fastclip.get_total_norm(tensors).item() for _ in range(20)}) == 1


def test_a_tensor_of_more_than_2_to_the_31_elements(backend):
    numel = 2**31 + 20_003
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 3 * numel:
        pytest.skip("needs 7 GB on the GPU")
    grad = torch.zeros(numel, dtype=torch.bfloat16, device="cuda")
    grad[0], grad[-100], grad[-1] = 200, 300, 600
    parameters = parameters_for([grad])
    assert fastclip.grad_stats({"grad": parameters[0]}).zeros.item() == numel - 3
    assert fastclip.clip_grad_norm_(parameters, 350.0) == 700
    assert [grad[i].item() for i in (0, -100, -1)] == [100, 150, 300]


def test_the_factor_has_the_bits_of_torch_on_this_gpu(backend):
    for total_norm in torch.rand(50, device="cuda") * 100 + 1:
        ours = gradients(2, dtypes=[torch.float32])
        theirs = [grad.clone() for grad in ours]
        fastclip.clip_grads_with_norm_(parameters_for(ours), 0.7, total_norm)
        torch.nn.utils.clip_grads_with_norm_(parameters_for(theirs), 0.7, total_norm)
        assert_same(ours, theirs)


def test_a_list_on_the_gpu_and_the_cpu():
    grads = gradients() + gradients(device="cpu")
    before = [grad.clone() for grad in grads]
    assert_clipped(grads, before, fastclip.clip_grad_norm_(parameters_for(grads), 5.0), 5.0)


@pytest.mark.parametrize("order", [1, -1], ids=["gpu first", "cpu first"])
def test_a_policy_on_the_gpu_and_the_cpu(order):
    grads = (gradients(dtypes=[torch.float32]) + gradients(device="cpu"))[::order]
    weights = [torch.zeros_like(grad, requires_grad=True) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad.clone()
    optimizer = fastclip.optim.SGD(weights, 1.0, max_norm=fastclip.ZScore(high=5.0), maximize=True)
    optimizer.step()
    assert_clipped(weights, grads, optimizer.last_clip.total_norm, 5.0)
    before = [grad.clone() for grad in grads]
    result = fastclip.Clipper(parameters_for(grads), fastclip.Percentile(9, 9, 5.0)).clip_()
    assert_clipped(grads, before, result.total_norm, 5.0)


@pytest.mark.parametrize("devices", [(1,), (0, 1), (1, 0)])
def test_other_gpus(backend, devices):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    grads = [grad for index in devices for grad in gradients(device=f"cuda:{index}")]
    before = [grad.clone() for grad in grads]
    norm = fastclip.clip_grad_norm_(parameters_for(grads), torch.tensor(5.0, device="cuda:0"))
    assert torch.cuda.current_device() == 0
    assert norm.device == grads[0].device
    assert_clipped(grads, before, norm, 5.0)

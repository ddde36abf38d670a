"""The CPU back end under threads, repetition and size."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from math import inf
from pathlib import Path

import pytest
import torch

import fastclip
from fastclip._backends.cpu import ISAS
from tests.oracle import (
    ORDERS,
    REALS,
    assert_norm,
    assert_rounded,
    assert_same,
    norm64,
    parameters_for,
    wide,
)
from tests.targets import cpu_kernels


def model_grads(seed, dtypes=REALS):
    generator = torch.Generator().manual_seed(seed)
    sizes = [300_001, 0, 17, 16_384, 16_385, *range(1, 200), 90_000]
    return [
        torch.randn(n, generator=generator).to(dtypes[i % len(dtypes)]) for i, n in enumerate(sizes)
    ]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("order", ORDERS)
def test_the_same_bits_at_any_thread_count(isa, order):
    def run(threads):
        with cpu_kernels(isa, threads):
            torch.manual_seed(0)
            rows = (50_000 ** torch.rand(1, 30_000)).long() - 1
            sparse = torch.sparse_coo_tensor(
                rows, torch.randn(30_000, 9), (50_000, 9), check_invariants=True
            )
            grads = [*model_grads(0), sparse]
            exact = norm64(grads, order)
            norm = fastclip.clip_grad_norm_(parameters_for(grads), 1, order)
            assert_norm(norm, exact)
            return norm, [grad.to_dense() for grad in grads]

    expected = run(1)
    for threads in (2, 3):
        assert_same(run(threads), expected)


@pytest.mark.parametrize("isa", ISAS)
def test_flushing_denormals_keeps_small_values(isa):
    grads = [torch.full((100,), 3e-7).half(), torch.full((100,), 1e-25)]
    expected = [norm64([grad]) for grad in grads]
    with cpu_kernels(isa, 1):
        torch.set_flush_denormal(True)
        try:
            norms = [fastclip.get_total_norm(grad) for grad in grads]
        finally:
            torch.set_flush_denormal(False)
    for norm, exact in zip(norms, expected, strict=True):
        assert_norm(norm, exact)


def test_python_threads_clip_different_models():
    def run(seed):
        grads = model_grads(seed, [torch.float32])
        parameters = parameters_for(grads)
        return [fastclip.clip_grad_norm_(parameters, 500 - 10 * i) for i in range(20)], grads

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4)))
    assert_same(together, [run(seed) for seed in range(4)])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100_000_calls_leak_nothing():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    grads = [torch.randn(5), torch.randn(3, 3).bfloat16()]
    parameters = [*parameters_for(grads), torch.nn.Parameter(torch.ones(1))]
    clipper, limit = fastclip.Clipper(parameters, 1.0), torch.tensor(1.0)

    def calls(count):
        for i in range(count):
            fastclip.clip_grad_norm_(parameters, 1.0)
            fastclip.clip_grad_value_(parameters, 1.0)
            if i % 4 == 0:
                fastclip.clip_grad_norm_(parameters, limit)
                clipper.clip_()
                with pytest.raises(TypeError):
                    fastclip.clip_grad_norm_([*parameters, "no"], 1.0)
        gc.collect()
        watched = [*grads, *parameters, parameters, limit, torch.strided]
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks(), resident()

    before, after = calls(2_000), calls(100_000)
    assert after[0] == before[0]
    assert after[1] - before[1] < 1_000
    assert after[2] - before[2] < 1 << 20  # The smallest leak would be 16 bytes a call.


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_a_tensor_above_two_to_the_31_elements(threads):
    size = 2**31 + 1001
    grad = torch.full((size,), 0.5, dtype=torch.float16)
    grad[-1] = 20_000
    with cpu_kernels("generic" if threads == 1 else "avx2", threads):
        assert fastclip.get_total_norm(grad, inf) == 20_000
        exact = ((size - 1) / 4 + 20_000**2) ** 0.5
        assert_norm(fastclip.clip_grad_norm_(parameters_for([grad]), exact / 2), exact)
    assert grad[-1] == 10_000
    assert [x.item() for x in grad[:-1].aminmax()] == [0.25, 0.25]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", REALS)
def test_a_list_large_enough_for_long_chunks(isa, dtype):
    sizes = [(8 << 20) // dtype.itemsize + 77, 16_385, 0, 131_073, 40_000, 5]
    before = [torch.randn(n).to(dtype) for n in sizes]
    exact, results = norm64(before), []
    for threads in (1, 3):
        grads = [grad.clone() for grad in before]
        parameters = parameters_for(grads)
        with cpu_kernels(isa, threads):
            stats = fastclip.grad_stats({str(i): p for i, p in enumerate(parameters)})
            assert_norm(stats.norm[3], norm64(before[3:4]))
            assert stats.max[0] == before[0].max()
            assert_norm(fastclip.clip_grad_norm_(parameters, exact / 3), exact)
            fastclip.clip_grad_value_(parameters, 0.5)
        results.append(grads)
    assert_same(*results)
    assert_rounded(torch.cat(grads), (wide(torch.cat(before)) / 3).clamp(-0.5, 0.5))


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("shape", [(1,), (7,), (10**6,), (300, 40), (2**31, 2**31)])
def test_sorting_sparse_rows_on_several_threads(shape, threads):
    indices = torch.stack([torch.randint(size, (50_000,)) for size in shape])
    values = torch.randint(-9, 10, (50_000,)).float()
    grad = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    expected = grad.coalesce()
    with cpu_kernels("generic", threads):
        fastclip.coalesce_grads_(parameters_for([grad]))
    assert_same((grad.indices(), grad.values()), (expected.indices(), expected.values()))

"""Lock-free training: workers clip their own gradients and step parameters that they all share."""

import time

import pytest
import torch
import torch.multiprocessing

import fastclip
from tests.oracle import assert_norm, norm64

WORKERS, STEPS, MAX_NORM, RATE = 2, 30, 0.5, 0.05


def problem():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(8, 1024, generator=generator)
    return x, torch.randn(8, 512, generator=generator) / 8


def loss_of(model):
    x, y = problem()
    return (model(x) - y).square().sum()


def work(model, start):
    torch.set_num_threads(1)  # A forked child cannot use the thread pool of its parent.
    start.wait(600)
    for _ in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        grads = [parameter.grad for parameter in model.parameters()]
        expected = norm64(grads)
        assert_norm(fastclip.clip_grad_norm_(model.parameters(), MAX_NORM), expected)
        assert norm64(grads) == pytest.approx(min(expected, MAX_NORM), rel=1e-5)
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=RATE)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_train_one_model(method):
    if method not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform has no {method}")
    model = torch.nn.Linear(1024, 512).share_memory()
    torch.nn.init.zeros_(model.weight)
    before = loss_of(model).item()

    context = torch.multiprocessing.get_context(method)
    start = context.Barrier(WORKERS)
    workers = [context.Process(target=work, args=(model, start)) for _ in range(WORKERS)]
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        fastclip.get_total_norm(torch.ones(1 << 22))  # Starts the pool that a fork leaves behind.
        for worker in workers:
            worker.start()
        deadline = time.monotonic() + 600
        for worker in workers:
            worker.join(deadline - time.monotonic())
        assert [worker.exitcode for worker in workers] == [0] * WORKERS
    finally:
        torch.set_num_threads(threads)
        for worker in workers:
            if worker.is_alive():
                worker.kill()
    assert loss_of(model).item() < before / 10

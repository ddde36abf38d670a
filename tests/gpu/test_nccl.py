"""Sharded clips on one GPU: over NCCL with the one rank that it allows, and over gloo with two."""

import os
from datetime import timedelta
from math import inf, nan

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fastclip
from tests.distributed.shards import from_shards, parameters_for
from tests.gpu.hardware import kernels_of, never_waiting
from tests.oracle import assert_norm, assert_rounded, norm64, wide

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
        dist.destroy_process_group()


def check(parameters, local, **options):
    before = [wide(each) for each in local]
    norm = fastclip.clip_grad_norm_(parameters, 1.0, **options)
    assert_norm(norm if type(norm) is torch.Tensor else norm.to_local(), norm64(before))
    for grad, old in zip(local, before, strict=True):
        assert_rounded(grad, old / (norm64(before) + 1e-6))
    clipper = fastclip.Clipper(parameters, fastclip.ZScore(), **options)
    for _ in range(2):
        clipper.clip_()
    with never_waiting():
        result = clipper.clip_()
    assert_norm(result.total_norm, norm64(local))


def test_a_process_group(backend, mesh):
    grads = [torch.randn(n, device="cuda") for n in (5, 70_001)]
    check(parameters_for(grads), grads, process_group=dist.group.WORLD)


@pytest.mark.parametrize("placement", [Shard(0), Replicate(), Partial()], ids=repr)
def test_dtensors(backend, mesh, placement):
    parameters = []
    for shape in ((5,), (301, 7)):
        tensor = distribute_tensor(torch.randn(shape, device="cuda"), mesh, [Replicate()])
        parameters.append(torch.nn.Parameter(tensor))
        parameters[-1].grad = tensor.from_local(tensor.to_local().clone(), mesh, [placement])
    check(parameters, [parameter.grad.to_local() for parameter in parameters])


def test_sharding_adds_one_copy_and_one_kernel(backend, mesh):
    """Three are the rank's own: the sums, its norm from them, and the scaling."""
    plain = [torch.randn(n, device="cuda") for n in (5, 70_001)]
    parameters = parameters_for([DTensor.from_local(grad, mesh, [Shard(0)]) for grad in plain])
    names = kernels_of(lambda: fastclip.clip_grad_norm_(parameters, 1e-3))
    assert len(names) == 5 and "ranks_kernel" in names[3], names


def test_a_process_group_in_a_cuda_graph(backend, mesh):
    grad = torch.ones(4, device="cuda")
    parameters, graph = parameters_for([grad]), torch.cuda.CUDAGraph()
    fastclip.clip_grad_norm_(parameters, 1.0, process_group=dist.group.WORLD)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        norm = fastclip.clip_grad_norm_(parameters, 1.0, process_group=dist.group.WORLD)
    grad.fill_(3.0)
    graph.replay()
    assert norm.item() == 6
    assert grad.tolist() == pytest.approx([0.5] * 4)


def test_offloaded_gradients_and_an_empty_list(mesh):
    options = {"process_group": dist.group.WORLD}
    norm = fastclip.clip_grad_norm_(parameters_for([torch.tensor([3.0, 4.0])]), 1.0, **options)
    assert norm.is_cpu and norm == 5
    assert fastclip.clip_grad_norm_([], 1.0, **options) == 0


def _one_of_two(rank, store, backend, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    pair = DeviceMesh.from_group(dist.group.WORLD, device)

    def norm_of(parameters, order=2.0):
        with fastclip.use_backend(backend):
            return fastclip.clip_grad_norm_(parameters, 1.0, order).to_local().item()

    for order, expected in ((2.0, 13), (1.0, 19), (inf, 12)):
        grads = [from_shards(pair, [3], [4]), torch.tensor([12.0], device=device)]
        assert norm_of(parameters_for(grads), order) == expected
        assert grads[0].to_local().item() == pytest.approx((3 + rank) / expected)
    assert torch.tensor(norm_of(parameters_for([from_shards(pair, [2], [nan])]), inf)).isnan()

    parameters = parameters_for([from_shards(pair, [3], [9]), *torch.full((2, 2), 2.0).to(device)])
    for parameter in parameters if rank else ():
        parameter.grad = None
    assert norm_of(parameters) == 5

    # Last, since it ends the use of the GPU by this process.
    parameters[1 + rank].grad, parameters[2 - rank].grad = torch.ones(2, device=device), None
    with pytest.raises(RuntimeError, match=r"device-side assert|disagree on which"):
        norm_of(parameters)
    os._exit(0)


def test_two_gloo_ranks(backend, tmp_path):
    torch.multiprocessing.spawn(_one_of_two, (tmp_path / "store", backend, "cuda"), 2)

"""Sharded clips over NCCL, with the one rank that a single GPU allows."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import fastclip
from tests.gpu.hardware import never_waiting
from tests.oracle import assert_norm, assert_rounded, norm64, parameters_for, wide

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

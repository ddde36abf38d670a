"""A later torch may drop any private name that fastclip uses."""

import sys

import pytest

from fastclip import _torch
from tests.commands import run

# Each name is hidden from a fresh import of fastclip alone, since torch still needs it.
SCRIPT = """
import operator, os, re, sys, warnings
from unittest import mock
import torch, torch._dynamo

source = open(sys.argv[1]).read()
names = re.findall(r'"torch[\\w.]*:([\\w.]+)"', source)
assert len(names) > 10
real = operator.attrgetter
for name in names:
    if os.fork():
        assert os.wait()[1] == 0
        continue
    hiding = lambda wanted, *more: real("missing" if wanted == name else wanted, *more)
    with mock.patch("operator.attrgetter", hiding), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        import fastclip
    weight = torch.zeros(2, requires_grad=True)
    optimizer = fastclip.optim.SGD([weight], 1.0, max_norm=1.0)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for step in (optimizer.step, fastclip.Clipper(torch.optim.SGD([weight], 1.0), 1.0).step):
        weight.grad = torch.tensor([3.0, 4.0])
        step()
    torch.testing.assert_close(weight.detach(), torch.tensor([-1.2, -1.6]))
    assert calls == [1]
    print(name, fastclip._C.kernels_allowed(), [str(each.message)[:200] for each in seen])
    sys.stdout.flush()
    os._exit(0)
"""


@pytest.mark.slow
def test_a_missing_name_costs_only_its_feature():
    lines = run(sys.executable, "-c", SCRIPT, _torch.__file__).splitlines()
    outcomes = {line.split()[0]: line for line in lines}
    assert " False " in outcomes["_is_tracing"]
    assert "slower torch back end" in outcomes["_is_tracing"]
    assert outcomes["_global_optimizer_pre_hooks"].endswith("True []")

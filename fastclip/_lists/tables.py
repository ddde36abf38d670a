"""An optimizer's step on a table whose gradient is sparse."""

from collections.abc import Callable

from torch import Tensor

from fastclip._backends.batch import Batch, Request
from fastclip._backends.choice import kernels_for
from fastclip._backends.cpu import CpuBatch
from fastclip._backends.reference_rows import update_rows_in_torch
from fastclip._backends.runs import SparseRows
from fastclip._backends.sparse_check import check_rows, is_proven
from fastclip._lists.sparse import flattened, has_every_row
from fastclip._native import C
from fastclip._rules import Method, Row


def with_dense_slots(row: Row) -> Row:
    """With views in place of sparse slots that hold every row."""
    sparse = {key: x for key, x in row.state.items() if isinstance(x, Tensor) and x.is_sparse}
    views = {key: x._values().view(x.shape) for key, x in sparse.items() if has_every_row(x)}
    return row._replace(state=row.state | views) if views else row


def kernels_for_state(
    row: Row, method: Method
) -> tuple[Callable[[C.TensorList], Batch], C.TensorList] | None:
    """The back end and the list for a row's weight and state, if kernels take those. The weight
    stands in for a gradient that they do not take as it is."""
    if type(row.grad) is not Tensor:
        return None
    lists, _ = C.split_updates([row._replace(grad=row.weight)], method)
    return (kernels, lists[0]) if lists and (kernels := kernels_for(lists[0])) else None


def _on_kernels(row: Row, method: Method, request: Request) -> bool:
    weight, grad = row.weight, row.grad
    values = grad._values()
    is_alike = values.dtype == weight.dtype and not values.is_neg()
    if not (is_alike and weight.is_contiguous() and weight.numel()):
        return False
    if (found := kernels_for_state(row, method)) is None:
        return False
    kernels, tensors = found
    moves_all, cells = method.moves_all(row.group), grad.shape[: grad.sparse_dim()].numel()
    case = weight.device, tensors.kinds, moves_all
    if kernels is not CpuBatch and not is_proven(check_rows, kernels, *case):
        return False
    keys = flattened(grad).contiguous()
    rows = SparseRows(keys, values, cells, weight.numel() // cells, moves_all)
    kernels(tensors).transform_rows(request, rows)
    return True


def step_table(row: Row, method: Method, request: Request) -> bool:
    """The gradient has each index once, but for padding. False if it has to be made dense."""
    if _on_kernels(row, method, request):
        return True
    if method.moves_all(row.group):
        return False
    update_rows_in_torch(row, flattened(row.grad).contiguous(), method, request)
    return True

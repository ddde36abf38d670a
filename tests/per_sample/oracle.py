"""What per-sample results must equal: one ordinary backward pass a sample, and dense algebra."""

import re

import torch

from fastclip.per_sample._jacobian import matrix_of


def loop_jacobian(fn, model, *batch):
    """H in float64, and the outputs."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    rows, outputs = [], []
    for i in range(len(batch[0])):
        output = fn(*(tensor[i : i + 1].clone() for tensor in batch)).reshape(-1)
        for element in output:
            model.zero_grad()
            if element.requires_grad:
                element.backward(retain_graph=True)
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            rows.append(torch.cat([grad.to_dense().flatten().double() for grad in grads]))
        outputs.append(output.detach())
    model.zero_grad()
    return torch.stack(rows), torch.stack(outputs).squeeze(1)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected).norm() / expected.norm())


def assert_methods_match(jac, model, dense, tolerance):
    """Every method of ``jac`` against the float64 matrix ``dense``."""
    v, w = dense.new_empty(dense.shape[1]).normal_(), dense.new_empty(len(dense)).normal_()
    dtype = jac.norms().dtype
    model.zero_grad()
    jac.backward(w)
    trainable = [p for p in model.parameters() if p.requires_grad]
    grads = torch.cat([(p * 0 if p.grad is None else p.grad).flatten() for p in trainable]).detach()
    model.zero_grad()
    results = {
        "dense": (jac.dense(), dense),
        "gram": (jac.gram(), dense @ dense.T),
        "matvec": (jac.matvec(v.to(dtype)), dense @ v),
        "matvec of float64": (jac.matvec(v), dense @ v),
        "rmatvec": (jac.rmatvec(w.to(dtype)), w @ dense),
        "rmatvec of float64": (jac.rmatvec(w), w @ dense),
        "backward": (grads, w @ dense),
        "norms": (jac.norms(), dense.norm(dim=1)),
        "diag": (jac.diag(), dense.square().sum(0)),
    }
    errors = {name: relative_error(*pair) for name, pair in results.items()}
    assert all(error <= tolerance for error in errors.values()), errors


def dense_step(dense, advantages, ratio, damping, previous=None):
    """x and the step H^T (ratio x) / N, by an SVD, which does not square the condition number."""
    advantages, ratio = advantages.double(), ratio.double()
    b = advantages if previous is None else advantages - dense @ previous.double()
    scale = (ratio / len(ratio)).sqrt()
    u, sigma, vh = torch.linalg.svd(scale[:, None] * dense, full_matrices=False)
    step = vh.T @ (sigma / (sigma**2 + damping) * (u.T @ (scale * b)))
    x = (b - dense @ step) / damping
    if u.shape[0] == u.shape[1]:  # That difference cancels, so only near-masked samples keep it.
        y = u @ (u.T @ (scale * b) / (sigma**2 + damping))
        x = torch.where(scale > scale.max() / 100, y / scale, x)
    return x, step


def exact_dense(jac):
    """The very gradients that ``jac`` holds. dense() would round each product of two factors."""
    return matrix_of(jac).dense(torch.float64)


def forms(jac):
    rows = [re.split(r"\s{2,}", line.strip()) for line in str(jac).splitlines()[2:]]
    return {row[0]: row[3] for row in rows}


def held(jac):
    return int(re.search(r"holds ([\d,]+) bytes", str(jac))[1].replace(",", ""))

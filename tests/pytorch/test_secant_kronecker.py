"""The Kronecker factors that `ConjugateGradient` and `BFGS` fit to changes of gradient."""

import torch

from osculate.arrays.torch_layout import Layout
from osculate.torch.secant_kronecker import SecantKronecker


def as_matrix(kronecker, size):
    return torch.stack([kronecker * unit for unit in torch.eye(size).double()])


def test_conjugate_steps_give_the_inverse_of_a_kronecker_product():
    torch.manual_seed(0)
    left, right, bias = (m @ m.T for m in (torch.randn(n, n + 1).double() for n in (3, 4, 3)))
    hessian = torch.block_diag(torch.kron(left, right), 1e3 * bias, 1e-2 * torch.ones(1, 1))
    layout = Layout([torch.zeros(3, 4), torch.zeros(3), torch.zeros(())])
    kronecker = SecantKronecker(layout, hessian, period=16)
    for _ in range(150):
        for change in torch.linalg.cholesky(hessian).T:  # Their outer products sum to it.
            gamma = kronecker.learn(2 * change, 4.0)
    product = gamma * as_matrix(kronecker, 16) @ hessian
    torch.testing.assert_close(product, torch.eye(16).double(), atol=0.02, rtol=0)


def test_a_dense_matrix_gets_the_same_inverse_even_where_a_side_is_too_wide():
    torch.manual_seed(0)
    layout = Layout([torch.zeros(130, 2), torch.zeros(2, 2, 3), torch.zeros(140)])
    matrix = torch.zeros(layout.size, layout.size).double()
    kronecker = SecantKronecker(layout, matrix, period=3)
    for change in torch.randn(3, layout.size).double():
        kronecker.learn(change, 1.0)
    kronecker.add_to(matrix, torch.tensor(2.0))
    torch.testing.assert_close(matrix, 2 * as_matrix(kronecker, layout.size))
    assert [[len(side) for side in pair] for pair in kronecker.factors] == [[1, 2], [2, 6], [1, 1]]

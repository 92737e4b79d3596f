"""The loss that every fit minimises, and SciPy's least squares on it."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import optimize, sparse

from .formulas import Floats, Mask


@dataclasses.dataclass
class Loss:
    """On the log errors, it is quadratic near zero and linear beyond, since the score is the mean absolute error.

    To that it adds a Gaussian prior at zero for each coefficient.
    """

    measured: Floats  # seconds
    outlier: Floats  # the log error beyond which a measurement pulls no harder
    importance: Floats  # how many independent measurements each counts as
    priors: Floats  # by coefficient: the spread, the lowest value and the highest

    def minimise(
        self,
        predict: Callable[[Floats], Floats],
        jacobian: Callable[[Floats], sparse.csr_array],
        start: Floats,
        free: Mask,
        evaluations: int,
    ) -> tuple[Floats, sparse.csr_array]:
        """The weights, of which those not `free` are zero, and the loss's Jacobian there by the free ones."""
        spread, lowest, highest = self.priors[free].T
        rows = len(self.measured)

        def weights_of(values: Floats) -> Floats:
            weights = np.zeros(len(free))
            weights[free] = values
            return weights

        def residuals(values: Floats) -> Floats:
            return np.concatenate([np.log(predict(weights_of(values)) / self.measured) / self.outlier, values / spread])

        def slopes(values: Floats) -> sparse.csr_array:
            weights = weights_of(values)
            errors = sparse.diags_array(1 / (predict(weights) * self.outlier)) @ jacobian(weights)[:, free]
            return sparse.vstack([errors, sparse.diags_array(1 / spread)], format="csr")

        def penalties(squares: Floats) -> Floats:
            """Each residual's, and its first two derivatives. Leaving the second at 0 makes the steps steadier."""
            result = np.array([squares, np.ones(len(squares)), np.zeros(len(squares))])
            root = np.sqrt(1 + squares[:rows])
            result[:2, :rows] = 2 * self.importance * (root - 1), self.importance / root
            return result

        inside = np.clip(start[free], lowest + spread / 10, highest - spread / 10)  # SciPy crawls away from a bound
        found = optimize.least_squares(
            residuals, inside, slopes, (lowest, highest), x_scale="jac", loss=penalties, max_nfev=evaluations
        )
        return weights_of(found.x), found.jac

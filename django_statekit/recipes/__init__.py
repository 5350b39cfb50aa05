"""Ready-made machines, for a `StateField` or an `Executor`."""

from .saga import SagaStep, saga

__all__ = ["SagaStep", "saga"]

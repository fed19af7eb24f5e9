"""Scoring a policy, local or remote, on episodes of a Gymnasium environment."""

from uwcql.evaluator.evaluation import Evaluation, evaluate, open_policy

__all__ = ["Evaluation", "evaluate", "open_policy"]

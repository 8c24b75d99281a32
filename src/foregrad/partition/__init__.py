"""Chooses which forward values are saved, and so which ones the backward computes again."""

from foregrad.partition.joint import Joint, NotKept, Partition, backward_graph
from foregrad.partition.shares import Needs, divide
from foregrad.partition.strategies import default_partition, min_cut_partition

__all__ = [
    "Joint",
    "Needs",
    "NotKept",
    "Partition",
    "backward_graph",
    "default_partition",
    "divide",
    "min_cut_partition",
]

"""Chooses which forward values are saved, and so which ones the backward computes again."""

from foregrad.partition.joint import Joint, Partition, backward_graph, split
from foregrad.partition.strategies import default_partition, min_cut_partition

__all__ = ["Joint", "Partition", "backward_graph", "default_partition", "min_cut_partition", "split"]

"""Seconds from Kubernetes' first record of each trouble to the status that names it.

Usage, after `make cluster`: python -m benchmarks.operator_causes
"""

import tempfile
from pathlib import Path

from tests.support.cluster import ROOT, Node
from tests.support.operator import proxied
from tests.support.operator_causes import provoke

if __name__ == "__main__":
    node = Node(ROOT / ".cluster")
    with proxied(node) as (admin, _), tempfile.TemporaryDirectory() as folder:
        for name, outcome in provoke(node, admin, Path(folder)).items():
            print(f"{name:20}{outcome.conditions['Stalled']['reason']:20}{outcome.delay:4.0f} s")

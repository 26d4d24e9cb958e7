"""Runs a Ray cluster of two nodes on loopback, each with its own KERNELPOOL_HOME.

It prints the address, kills the second node at each line of input, and stops at the end of input.
"""

import os
import sys
from unittest import mock

from ray._private.node import Node
from ray.cluster_utils import Cluster

folder, *cpus = sys.argv[1:]
cluster = Cluster()
# Even with the dashboard and usage reports off, this server probes the clouds' metadata addresses.
with mock.patch.object(Node, "start_api_server"):
    for index, count in enumerate(cpus):
        os.environ["KERNELPOOL_HOME"] = f"{folder}/node{index}"
        head = {"include_dashboard": False, "no_monitor": True} if index == 0 else {}
        node = cluster.add_node(num_cpus=int(count), node_ip_address="127.0.0.1", **head)
try:
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(node, allow_graceful=False)
        print("killed", flush=True)
finally:
    cluster.shutdown()

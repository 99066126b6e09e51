"""`nn.Graph`: OneFlow's class for a compiled model or training step, over `oneflow_compile`."""

from jflow.graph.config import GraphConfig
from jflow.graph.graph import Graph
from jflow.graph.proxy import GraphModule, ProxyModule

__all__ = ["Graph", "GraphConfig", "GraphModule", "ProxyModule"]

"""OneFlow's path to `jflow.graph`, which stands on the layers above this one and so is imported late."""

from jflow.graph import Graph, GraphConfig, GraphModule, ProxyModule

__all__ = ["Graph", "GraphConfig", "GraphModule", "ProxyModule"]

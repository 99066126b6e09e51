"""Bridges to other libraries. Each imports its library, so `import jflow` imports none of them."""

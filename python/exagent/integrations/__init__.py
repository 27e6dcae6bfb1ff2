"""Adapters that plug other systems into exagent's interfaces.

Each needs the package extra of the same name.
"""

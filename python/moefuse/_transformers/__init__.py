"""Runs Transformers' MoE blocks through the operator. docs/transformers.md describes it.

`import moefuse` imports `registration`, so this file must import no framework.
"""

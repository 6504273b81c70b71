"""The layer under the front ends. It imports none of their libraries."""

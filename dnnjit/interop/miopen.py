"""MIOpenDriver command lines as graphs."""

from dnnjit.frontends.miopen import Problem, find_commands, problems

__all__ = ["Problem", "find_commands", "problems"]

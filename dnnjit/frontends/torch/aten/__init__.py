"""Rules for the rest of Core ATen, and the decompositions that lead other operators to rules."""

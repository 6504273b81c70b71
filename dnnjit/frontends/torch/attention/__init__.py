"""torch's attention operators, as dnnjit's."""

"""The intermediate form: index expressions, scalar expressions and the three anchors."""

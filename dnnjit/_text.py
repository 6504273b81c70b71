"""Users' text, made fit to show."""


def printable(given: object) -> str:
    """One line that cannot steer a terminal: line breaks, escape sequences and invisible characters are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(given))

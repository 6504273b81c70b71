"""Operations on quantised numbers."""

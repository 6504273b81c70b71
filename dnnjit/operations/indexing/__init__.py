"""Operations whose indices are data: selecting, scattering, ordering and resizing."""

"""Operations on one device's own arrays, tuned for each platform."""

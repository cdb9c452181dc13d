"""Operations that are plain JAX on every platform, most with a custom gradient."""

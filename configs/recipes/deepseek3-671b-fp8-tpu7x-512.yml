# The bfloat16 recipe with 8-bit products, which also halves the bytes of the experts' gathered weights.
base_config: deepseek3-671b-bf16-tpu7x-512.yml

quantization: fp8_full

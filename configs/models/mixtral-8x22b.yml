# Mixtral 8x22B, with the vocabulary of its instruction-tuned release: 141B parameters, 39B of them active.
base_config: mixtral-8x7b.yml

base_emb_dim: 6144
base_mlp_dim: 16384
base_num_decoder_layers: 56
vocab_size: 32768
base_num_query_heads: 48
max_position_embeddings: 65536

"""What reading and writing PEFT's folders share: adapter_config.json, and the names of target modules."""

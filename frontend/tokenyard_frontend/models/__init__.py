"""What a frontend knows of a model: its tokenizer, chat template, limits and defaults."""

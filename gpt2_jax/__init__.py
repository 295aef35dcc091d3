"""Fine-tune every weight of any GPT-2 on one free accelerator."""

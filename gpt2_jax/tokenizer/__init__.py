"""Turns text into ids and back, with any Hugging Face vocabulary or a SentencePiece model."""

from gpt2_jax.tokenizer.base import END_OF_TEXT, Tokenizer
from gpt2_jax.tokenizer.loading import FILES, load, present
from gpt2_jax.tokenizer.pieces import train_sentencepiece

__all__ = ["END_OF_TEXT", "FILES", "Tokenizer", "load", "present", "train_sentencepiece"]

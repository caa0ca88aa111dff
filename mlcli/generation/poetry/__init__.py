"""Generating Tang poems that satisfy the tone and rhyme rules of regulated verse."""

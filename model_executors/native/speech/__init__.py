"""Whisper: from a spectrogram to the rows that the encoder reads, and from windows to a transcript."""

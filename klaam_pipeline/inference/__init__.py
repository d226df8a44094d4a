"""Running a trained model: transcription, beam search and forced alignment."""

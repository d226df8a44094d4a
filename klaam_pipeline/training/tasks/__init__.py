"""What a model is trained to do: write a transcript, or give a clip one label."""

"""One live meter: its life from opening to closing, and the training thread's side."""

"""Have Dynamo trace a frame, and keep it from what would differ from eager."""

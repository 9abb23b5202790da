"""Take a torch-level graph through AOTAutograd, to ATen graphs with eager's gradients."""

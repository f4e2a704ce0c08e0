"""What people look at: the HTML report, and images with boxes drawn on them."""

"""Reading images, masks and data sets as users keep them."""

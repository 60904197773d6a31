"""The networks that turn pixels into feature maps. A backbone is a trunk and a neck."""

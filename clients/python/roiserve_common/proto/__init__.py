"""The API's messages. `make proto` generates them."""

from roiserve_common.proto import detection_pb2 as messages

SERVICE: str = messages.DESCRIPTOR.services_by_name["DetectionService"].full_name

__all__ = ["SERVICE", "messages"]

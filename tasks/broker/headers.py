"""The headers that tokenpace adds to a Celery message."""

# The lane, model, endpoint and customer, so that the channel need not open the body. It is not sent.
FLOW = "tokenpace_flow"
# The same in every copy of one message, and different when a task id is used again.
PUBLICATION = "tokenpace_publication"
# A fingerprint of the request, the customer and the endpoint. The task's result carries it under the same name.
REQUEST = "tokenpace_request"
# The endpoint that the sender's settings name.
ENDPOINT = "tokenpace_endpoint"
# Messages of one customer that differ in it take turns, as two bulk runs do.
SHARE = "tokenpace_share"

package store

import "github.com/nats-io/nats.go"

// Listen calls receive with each message that workers send each other on a subject. Such messages are not stored,
// so they can be lost.
func Listen(nc *nats.Conn, subject string, receive func(data []byte)) (stop func(), err error) {
	sub, err := nc.Subscribe(subject, func(msg *nats.Msg) { receive(msg.Data) })
	return func() { _ = sub.Unsubscribe() }, err // Unsubscribing fails only on a closed connection.
}

package store

import "github.com/nats-io/nats.go"

// Listen passes on what workers tell each other on a subject. Nothing stores it, so it can be lost.
func Listen(nc *nats.Conn, subject string, receive func(data []byte)) (stop func(), err error) {
	sub, err := nc.Subscribe(subject, func(msg *nats.Msg) { receive(msg.Data) })
	return func() { _ = sub.Unsubscribe() }, err // That fails only on a closed connection.
}

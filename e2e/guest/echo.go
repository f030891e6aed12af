//go:build linux

package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
)

var echoAt = flag.String("echo", "",
	"do nothing but echo each connection to this address, and add the member's name once its input has ended")

func echo() error {
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", *echoAt)
	if err != nil {
		return err
	}
	fmt.Println("listening at", listener.Addr())
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			if _, err := io.Copy(conn, conn); err == nil {
				_, _ = io.WriteString(conn, os.Getenv("SUBLET_MEMBER"))
			}
		}()
	}
}

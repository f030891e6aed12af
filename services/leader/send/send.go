// Package send delivers one notification, by HTTP or by mail, to a host that an admin has allowed.
package send

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/quotedprintable"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/smtp"
	"net/textproto"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sublet/sublet/internal/core/notify"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ErrLater means that the receiver has not taken the message, and may do so later. After any other error it either
// never will, or may have it already.
var ErrLater = errors.New("it is out of reach")

const maxRedirects = 3

// Message sends a notification with the end of its work's output. Its errors leave the address out.
func Message(ctx context.Context, settings notify.Settings, n *pb.Notification, output string) error {
	if err := settings.Check(n.GetAddress()); err != nil {
		return err
	}
	if mailbox, ok := strings.CutPrefix(n.GetAddress(), notify.Mail); ok {
		return mail(ctx, settings, mailbox, n, output)
	}
	return post(ctx, settings, n, output)
}

var escapes = regexp.MustCompile(`\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]`)

// LastLines gives the end of some output as plain text, with each line as its last carriage return left it.
func LastLines(output string, most int) string {
	lines := strings.Split(strings.TrimRight(strings.ToValidUTF8(output, ""), "\r\n"), "\n")
	lines = lines[max(0, len(lines)-most):]
	for i, line := range lines {
		line = strings.TrimRight(line, "\r")
		lines[i] = escapes.ReplaceAllString(line[strings.LastIndexByte(line, '\r')+1:], "")
	}
	return strings.Join(lines, "\n")
}

// chat keeps output from closing its block, or from mentioning a whole channel.
var chat = strings.NewReplacer("```", "` ` `", "<", "&lt;", ">", "&gt;", "&", "&amp;")

func post(ctx context.Context, settings notify.Settings, n *pb.Notification, output string) error {
	text := "sublet: " + chat.Replace(n.GetText())
	if output != "" {
		text += "\n```\n" + chat.Replace(output) + "\n```"
	}
	body, err := json.Marshal(map[string]any{
		"id": n.GetId(), "event": n.GetEvent(), "keyspace": n.GetKeyspace(), "name": n.GetName(), "text": text,
		"exit_code": n.GetExitCode(), "at": n.GetAt().AsTime(), "output": output,
	})
	if err != nil {
		return err
	}
	var connected atomic.Bool
	ctx = httptrace.WithClientTrace(ctx,
		&httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, n.GetAddress(), bytes.NewReader(body))
	if err != nil {
		return errors.New("its URL cannot be requested")
	}
	req.Header.Set("Content-Type", "application/json")
	client := &http.Client{
		Transport: &http.Transport{DisableKeepAlives: true},
		CheckRedirect: func(next *http.Request, before []*http.Request) error {
			if next.Method != http.MethodPost || len(before) > maxRedirects {
				return http.ErrUseLastResponse
			}
			next.Header.Del("Referer")
			return settings.Check(next.URL.String())
		},
	}
	response, err := client.Do(req)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	if err != nil && !connected.Load() {
		return fmt.Errorf("%w: %w", ErrLater, err)
	} else if err != nil {
		return err
	}
	defer response.Body.Close()
	switch code := response.StatusCode; {
	case code == http.StatusTooManyRequests || code >= http.StatusInternalServerError && code != http.StatusGatewayTimeout:
		return fmt.Errorf("%w: it answers with status %d", ErrLater, code)
	case code >= http.StatusMultipleChoices:
		return fmt.Errorf("it answers with status %d", code)
	}
	return nil
}

func mail(ctx context.Context, settings notify.Settings, to string, n *pb.Notification, output string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", settings.SMTP)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrLater, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	client, body, err := beginMail(conn, settings, to)
	begun := err == nil
	if begun {
		if err = cmp.Or(writeMail(body, settings.From, to, n, output), body.Close()); err == nil {
			_ = client.Quit() // The server has the message.
			return nil
		}
	}
	const permanent = 500
	if refusal, ok := errors.AsType[*textproto.Error](err); ok && refusal.Code < permanent || !ok && !begun {
		return fmt.Errorf("%w: %w", ErrLater, err)
	}
	return err
}

func beginMail(conn net.Conn, settings notify.Settings, to string) (*smtp.Client, io.WriteCloser, error) {
	host, _, _ := net.SplitHostPort(settings.SMTP) // It has been dialled.
	client, err := smtp.NewClient(conn, host)
	if err != nil {
		return nil, nil, err
	}
	// A relay on the same machine seldom has a certificate for its loopback address.
	if offered, _ := client.Extension("STARTTLS"); offered && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		err = client.StartTLS(&tls.Config{ServerName: host})
	}
	if err == nil {
		err = cmp.Or(client.Mail(settings.From), client.Rcpt(to))
	}
	if err != nil {
		return nil, nil, err
	}
	body, err := client.Data()
	return client, body, err
}

// writeMail puts only checked names in the headers.
func writeMail(w io.Writer, from, to string, n *pb.Notification, output string) error {
	verb := map[string]string{notify.End: "ended", notify.Fail: "failed", notify.Lost: "lost work"}[n.GetEvent()]
	_, domain, _ := strings.Cut(from, "@")
	_, errHead := fmt.Fprintf(w, "From: %s\nTo: %s\nSubject: sublet: %s has %s\nDate: %s\nMessage-ID: <%s@%s>\n"+
		"Auto-Submitted: auto-generated\nMIME-Version: 1.0\nContent-Type: text/plain; charset=utf-8\n"+
		"Content-Transfer-Encoding: quoted-printable\n\n",
		from, to, n.GetName(), verb, n.GetAt().AsTime().Format(time.RFC1123Z), n.GetId(), domain)
	body := quotedprintable.NewWriter(w)
	_, errBody := fmt.Fprintf(body, "%s\n\n%s\n", n.GetText(), output)
	return cmp.Or(errHead, errBody, body.Close())
}

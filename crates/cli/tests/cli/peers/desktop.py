"""A notification server on the session bus. It logs each call to ~/desktop.log, and presses whatever ~/press names."""

import json
from pathlib import Path

import dbus.service
from dbus.mainloop.glib import DBusGMainLoop
from gi.repository import GLib

NAME = "org.freedesktop.Notifications"


def log(**entry):
    with open(Path.home() / "desktop.log", "a") as file:
        print(json.dumps(entry), file=file)


class Server(dbus.service.Object):
    last = 0

    @dbus.service.method(NAME, out_signature="as")
    def GetCapabilities(self):
        return ["actions", "body", "body-markup"]

    @dbus.service.method(NAME, in_signature="susssasa{sv}i", out_signature="u")
    def Notify(self, _app, _replaces, _icon, title, body, actions, _hints, _timeout):
        self.last += 1
        log(shown=self.last, title=title, body=body, actions=actions)
        return self.last

    @dbus.service.method(NAME, in_signature="u")
    def CloseNotification(self, number):
        log(closed=number)

    @dbus.service.signal(NAME, signature="us")
    def ActionInvoked(self, number, key):
        pass

    def press(self):
        wanted = Path.home() / "press"
        if wanted.exists() and (key := wanted.read_text()):
            wanted.unlink()
            self.ActionInvoked(self.last, key)
        return True


bus = dbus.SessionBus(mainloop=DBusGMainLoop())
name = dbus.service.BusName(NAME, bus)
GLib.timeout_add(20, Server(bus, "/org/freedesktop/Notifications").press)
log(ready=True)
GLib.MainLoop().run()

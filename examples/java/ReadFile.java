/* Reads a file into a buffer through libgpuio, urgently and with a deadline, and reports the route.
 * It uses the foreign function API of Java 22 and later, so there is no JNI code to compile.
 *
 *     java --enable-native-access=ALL-UNNAMED -Dgpuio.library="$(gpuio config --library)" \
 *         ReadFile.java FILE_OR_URI [SECONDS] */

import static java.lang.foreign.MemoryLayout.PathElement.groupElement;
import static java.lang.foreign.MemoryLayout.sequenceLayout;
import static java.lang.foreign.MemoryLayout.structLayout;
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BYTE;
import static java.lang.foreign.ValueLayout.JAVA_DOUBLE;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.io.IOException;
import java.lang.foreign.Arena;
import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.StructLayout;
import java.lang.foreign.SymbolLookup;
import java.lang.invoke.MethodHandle;
import java.util.zip.CRC32;

public final class ReadFile {
    public static void main(String[] arguments) throws Throwable {
        if (arguments.length < 1 || arguments.length > 2) {
            System.err.println("usage: ReadFile FILE_OR_URI [SECONDS]");
            System.exit(2);
        }
        try {
            read(arguments[0], arguments.length == 2 ? Double.parseDouble(arguments[1]) : 30);
        } catch (IOException error) {
            System.err.println("ReadFile: " + error.getMessage());
            System.exit(1);
        }
    }

    static void read(String uri, double seconds) throws Throwable {
        try (Arena arena = Arena.ofConfined()) {
            MemorySegment created = arena.allocate(ADDRESS);
            Gpuio.check(Gpuio.INIT.invoke(created, MemorySegment.NULL));
            MemorySegment context = created.get(ADDRESS, 0);
            try {
                Gpuio.check(Gpuio.OPEN.invoke(context, arena.allocateFrom(uri), created));
                MemorySegment file = created.get(ADDRESS, 0);
                long size = Gpuio.check(Gpuio.SIZE.invoke(context, file));

                // The buffer is outside the Java heap, whose objects the collector may move. This
                // one is never freed. Yours may be, once gpuio_wait has returned anything but
                // GPUIO_STALLED.
                MemorySegment buffer = Arena.global().allocate(size, 4096);

                MemorySegment options = Gpuio.allocate(arena, Gpuio.OPTIONS);
                double deadline = (double) Gpuio.TIME.invoke() + seconds;
                options.set(JAVA_INT, Gpuio.offset(Gpuio.OPTIONS, "priority"), Gpuio.URGENT);
                options.set(JAVA_DOUBLE, Gpuio.offset(Gpuio.OPTIONS, "deadline"), deadline);
                Gpuio.check(Gpuio.READ_ASYNC.invoke(context, file, 0L, buffer, size, options, created));
                MemorySegment request = created.get(ADDRESS, 0);

                MemorySegment route = Gpuio.allocate(arena, Gpuio.ROUTE);
                Gpuio.check(Gpuio.GET_ROUTE.invoke(request, route));
                long count = Gpuio.check(Gpuio.WAIT.invoke(request));

                System.out.printf("Read %d bytes, whose CRC-32 is %08x.%n", count, crc32(buffer));
                System.out.println(describe(route));
            } finally {
                Gpuio.check(Gpuio.FINALIZE.invoke(context)); // This closes the file too.
            }
        }
    }

    static String describe(MemorySegment route) {
        String text = "";
        for (String field : new String[] {"transport", "engine", "path", "reason"}) {
            String value = route.getString(Gpuio.offset(Gpuio.ROUTE, field));
            if (!value.isEmpty()) text += " " + field + "=" + value;
        }
        return text.isEmpty() ? "There was nothing to move." : "The route:" + text;
    }

    static long crc32(MemorySegment bytes) {
        final long step = 1 << 30; // A ByteBuffer holds less than 2 GiB.
        CRC32 sum = new CRC32();
        for (long at = 0; at < bytes.byteSize(); at += step) {
            sum.update(bytes.asSlice(at, Math.min(step, bytes.byteSize() - at)).asByteBuffer());
        }
        return sum.getValue();
    }
}

/** The part of gpuio.h that this program uses. */
@SuppressWarnings("restricted")
final class Gpuio {
    private static final SymbolLookup LIBRARY =
            SymbolLookup.libraryLookup(System.getProperty("gpuio.library", "libgpuio.so"), Arena.global());

    static final int URGENT = 1;

    /** gpuio_options_t. */
    static final StructLayout OPTIONS = structLayout(
            JAVA_LONG.withName("size"),
            JAVA_INT.withName("priority"),
            JAVA_INT.withName("flags"),
            JAVA_DOUBLE.withName("deadline"),
            ADDRESS.withName("stream"),
            ADDRESS.withName("callback"),
            ADDRESS.withName("user_data"));

    /** gpuio_route_t. */
    static final StructLayout ROUTE = structLayout(
            JAVA_LONG.withName("size"),
            sequenceLayout(32, JAVA_BYTE).withName("transport"),
            sequenceLayout(32, JAVA_BYTE).withName("engine"),
            sequenceLayout(32, JAVA_BYTE).withName("path"),
            sequenceLayout(1024, JAVA_BYTE).withName("reason"));

    static final MethodHandle LAST_ERROR = function("gpuio_last_error", ADDRESS);
    static final MethodHandle TIME = function("gpuio_time", JAVA_DOUBLE);
    static final MethodHandle INIT = function("gpuio_init", JAVA_INT, ADDRESS, ADDRESS);
    static final MethodHandle FINALIZE = function("gpuio_finalize", JAVA_INT, ADDRESS);
    static final MethodHandle OPEN = function("gpuio_open", JAVA_INT, ADDRESS, ADDRESS, ADDRESS);
    static final MethodHandle SIZE = function("gpuio_size", JAVA_LONG, ADDRESS, ADDRESS);
    static final MethodHandle READ_ASYNC = function(
            "gpuio_read_async", JAVA_INT, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);
    static final MethodHandle GET_ROUTE = function("gpuio_route", JAVA_INT, ADDRESS, ADDRESS);
    static final MethodHandle WAIT = function("gpuio_wait", JAVA_LONG, ADDRESS);

    private static MethodHandle function(String name, MemoryLayout result, MemoryLayout... parameters) {
        return Linker.nativeLinker()
                .downcallHandle(LIBRARY.find(name).orElseThrow(), FunctionDescriptor.of(result, parameters));
    }

    /** Returns a struct that has its size at its start, and zeros, which are the defaults. */
    static MemorySegment allocate(Arena arena, StructLayout layout) {
        MemorySegment struct = arena.allocate(layout);
        struct.set(JAVA_LONG, 0, layout.byteSize());
        return struct;
    }

    static long offset(StructLayout layout, String field) {
        return layout.byteOffset(groupElement(field));
    }

    /** Returns a function's result, or throws if that is a negative errno. */
    static long check(Object result) throws Throwable {
        long value = ((Number) result).longValue();
        if (value >= 0) return value;
        MemorySegment message = (MemorySegment) LAST_ERROR.invoke();
        throw new IOException(message.reinterpret(Long.MAX_VALUE).getString(0));
    }
}
